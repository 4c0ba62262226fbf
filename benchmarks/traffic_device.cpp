// Makes torch believe in one CUDA device, whatever its build. Autograd otherwise aborts on a fake CUDA tensor.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

struct OneIdleDevice : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  static Device only() { return {kCUDA, 0}; }
  static Stream queue() { return Stream(Stream::DEFAULT, only()); }

  Device getDevice() const override { return only(); }
  Device exchangeDevice(Device) const override { return only(); }
  Stream getStream(Device) const noexcept override { return queue(); }
  Stream getDefaultStream(Device) const override { return queue(); }
  Stream exchangeStream(Stream) const noexcept override { return queue(); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

// Called once torch is imported, since a CUDA build has then put its own guard in this place.
extern "C" void install_device() { c10::impl::DeviceGuardImplRegistrar(kCUDA, new OneIdleDevice()); }

struct IdleHooks : CUDAHooksInterface {
  explicit IdleHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, IdleHooks);

}  // namespace at
