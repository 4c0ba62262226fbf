"""metrics.csv, saved again by other programs."""

import csv
import resource
import tracemalloc

import pytest

from mhc.diagnostics.metrics_file import MetricsFile

COLUMNS = ["step", "loss", "val_loss"]
KEPT = [{"step": "1", "loss": "5.5", "val_loss": ""}, {"step": "2", "loss": "4e-05", "val_loss": "3.25"}]
NEW = {"step": "3", "loss": "2", "val_loss": ""}


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("step,loss,val_loss\n1,5.5,\n2,4e-05,3.25\n3,9,\n1", "utf-8"),
        ("step;loss;val_loss\r\n1;5,5;\r\n2;4e-05;3,25", "utf-8-sig"),
        ("step\tloss\tval_loss\n1\t5.5\n2\t4e-05\t3.25\n", "utf-16"),
        ('"Val_Loss","Step","Loss"\r"","1.0","5.5"\r"3.25","2.0","4e-05"\r', "utf-8"),
        ("sep=;\nstep;loss;val_loss;\n;;;\n1;5.5;;\n\n2;4e-05;3.25;\n", "utf-8"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_rows_are_kept(tmp_path, text, encoding):
    path = tmp_path / "metrics.csv"
    path.write_bytes(text.encode(encoding))
    file = MetricsFile(path, 2, COLUMNS, tmp_path / "later.csv")
    file.add({"step": 3, "loss": 2.0})
    file.write()
    assert rows(path) == [*KEPT, NEW]


def test_a_column_that_is_added_during_the_run_is_kept(tmp_path):
    file = MetricsFile(path := tmp_path / "metrics.csv", 0, COLUMNS, tmp_path / "later.csv")
    path.write_bytes('remark,step,loss,val_loss\n"d\xe9j\xe0, vu",1,5.5,\n'.encode("cp1252"))
    file.add({"step": 2, "loss": 2.0})
    file.write()
    file.amend({"step": 2, "val_loss": 1.5})
    assert path.read_text("cp1252") == 'step,loss,val_loss,remark\n1,5.5,,"d\xe9j\xe0, vu"\n2,2,1.5,\n'


@pytest.mark.parametrize("text", ["step,loss\n1,5.5\nmean,5.5\n", "Schritt,Verlust\n1,5.5\n"])
def test_what_is_not_understood_is_kept_in_a_copy(tmp_path, text):
    (tmp_path / "metrics.csv").write_text(text)
    with pytest.warns(UserWarning, match="is no step's row"):
        MetricsFile(tmp_path / "metrics.csv", 1, COLUMNS, tmp_path / "later.csv")
    assert [path.read_text() for path in tmp_path.glob("metrics.csv.kept-*")] == [text]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_a_long_file_is_never_in_memory(tmp_path, delimiter):
    path, later, steps = tmp_path / "metrics.csv", tmp_path / "later.csv", 20_000
    lines = ["step,loss,val_loss\n", *(f"{step},{1 / step:.9g},\n" for step in range(1, steps + 3))]
    path.write_text("".join(lines).replace(",", delimiter))
    tracemalloc.start()
    try:
        file = MetricsFile(path, steps, COLUMNS, later)
        file.amend({"step": steps, "val_loss": 1.5})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * steps  # A row in memory takes more as one string, and far more as cells.
    assert path.read_text() == "".join(lines[:-2]).removesuffix("\n") + "1.5\n"
    assert later.read_text() == "".join([lines[0], *lines[-2:]])


def test_rows_that_do_not_fit_on_the_disk_are_written_whole_or_not_at_all(tmp_path):
    file = MetricsFile(path := tmp_path / "metrics.csv", 0, COLUMNS, tmp_path / "later.csv")
    file.add({"step": 3, "loss": 2.0})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 3, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*metrics\.csv"):
            file.write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.write()
    assert rows(path) == [NEW]
