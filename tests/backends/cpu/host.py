LACKS = {"write_read", "quantized_mm"}


def refuses(call):
    return False
