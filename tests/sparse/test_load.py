"""Reading sparse matrices from files, as people save them and as they get damaged."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import time
import zipfile
from pathlib import Path

import numpy
import pytest
import scipy.io
import scipy.sparse

import opsmith as ops

BANNER = "%%MatrixMarket matrix coordinate real general\n"
MARKET = BANNER + "% a comment\n3 3 3\n1 2 1.5\n3 1 -2\n2 2 4e2\n"
WEIGHTED = [[0, 1.5, 0], [0, 400, 0], [-2, 0, 0]]
PLAIN = [[0, 1, 0], [0, 1, 0], [1, 0, 0]]


@pytest.fixture
def load(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ops.sparse.load(tmp_path / name, **options)

    return load


def npz(matrix):
    scipy.sparse.save_npz(file := io.BytesIO(), matrix)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "text", "dense"),
    [
        ("a.mtx", MARKET, WEIGHTED),
        ("named.txt", "\n " + MARKET[1:].upper().rstrip(), WEIGHTED),
        ("a.mtx", BANNER + "3 3 3\n 1\t2 +1.5D0 % why\n\n% more\n3 1 -2.\n2 2 .4E+3\n\n", WEIGHTED),
        ("a.mtx", BANNER.replace("general", "skew-symmetric") + "2 2 1\n1 2 3\n", [[0, 3], [-3, 0]]),
        ("a.mtx", "%%MatrixMarket matrix array integer symmetric\n2 2\n1\n2\n0\n", [[1, 2], [2, 0]]),
        ("a.txt", "% mine\nA title\n" + MARKET, WEIGHTED),
        ("a.mtx", BANNER + "1 2 0\n", [[0, 0]]),
        ("a.smtx", "3, 3, 3\n0 1 2 3 \n1 1 0 \n", PLAIN),
        ("a.smtx", "1, 2, 0\n0 0\n\n", [[0, 0]]),
        ("a.txt", "# Directed graph\n# FromNodeId\tToNodeId\n0\t1\n2\t0\n1\t1\n", PLAIN),
        ("a.edges", "% asym weighted\n0 1 1.5 999\n2  0 -2 999\n1 1 400 999", WEIGHTED),
        ("a.edges", "0 1 {}\n2 0 {}\n1 1 {}\n", PLAIN),
        ("a.edges", "0 1 {'weight': 1.5}\n2 0 {'weight': -2, 'x': 1}\n1 1 {'weight': 400}\n", WEIGHTED),
        ("a.csv", 'My graph\n\n"id 1","id 2"\n"0","1"\n,\n2, 0\n1.0,1,\n', PLAIN),
        ("a.csv", "from;to;weight\n0;1;1,5\n2;0;-2\n1;1;400\n", WEIGHTED),
        ("a.csv", ",dst,src,weight\n0,1,0,1.5\n1,0,2,-2\n2,1,1,400\n", WEIGHTED),
        (
            "a.csv",
            "Source,Target,Type,Weight\n0,1,Directed,1.5\n2,0,Directed,-2\n1,1,Directed,400\n",
            WEIGHTED,
        ),
        ("a.csv", "u,v,length\n,,km\n0,1,1.5\n2,0,−2\n1,1,400\n", WEIGHTED),
        ("a.tsv", "a\tb\ttimestamp\n0\t1\t17\n2\t0\t18\n1\t1\t19\n", PLAIN),
    ],
)
def test_text_in_any_encoding_and_with_any_line_ends(load, name, text, dense):
    assert load(name, text).to_dense().tolist() == dense
    assert load(name, text.replace("\n", "\r\n").encode("utf-8-sig")).to_dense().tolist() == dense
    assert load(name.upper(), text.replace("\n", "\r").encode("utf-16")).to_dense().tolist() == dense
    assert load(name + ".gz", gzip.compress(text.encode())).to_dense().tolist() == dense


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz(load, layout):
    content = npz(scipy.sparse.coo_array(numpy.float32(WEIGHTED)).asformat(layout))
    for A in (load("a.npz", content), load("a.npz.gz", gzip.compress(content))):
        assert (A.to_dense().tolist(), A.dtype) == (WEIGHTED, "float32")


def tar(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, text in files.items():
            (member := tarfile.TarInfo(name)).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


DOWNLOADS = {
    "a.tar.gz": gzip.compress(tar({"a/a_b.mtx": BANNER + "1 1 0\n", "a/a.mtx": MARKET})),
    "a.tar.bz2": bz2.compress(tar({"a/meta.a": "name: a", "a/out.a": "0 1 1.5\n2 0 -2\n1 1 400\n"})),
    "a.tar": tar({"./a.mtx": MARKET, "./._a.mtx": "?"}),
    "a.zip": zipped({"a.mtx.gz": gzip.compress(MARKET.encode()), "readme.html": "", "__MACOSX/a": ""}),
    "b.zip": zipped({"a.npz": npz(scipy.sparse.csr_array(WEIGHTED))}),
    "a.mtx.xz": lzma.compress(MARKET.encode()),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_download_is_read_as_it_comes(load, name):
    assert load(name, DOWNLOADS[name]).to_dense().tolist() == WEIGHTED


def test_an_archive_is_held_to_the_limit(load):
    with pytest.raises(ValueError, match="inflated size is over the limit"):
        load("a.zip", zipped({"a.txt": "0 1\n" * 1000}), max_bytes=1000)


def test_dtype_and_device(load, device):
    assert (load("a.mtx", MARKET).dtype, load("a.txt", "0 1").dtype) == ("float64", "float32")
    A = load("a.mtx", MARKET, dtype="bfloat16", device=device)
    assert A.device.startswith(device)
    assert A.to_dense().tolist() == WEIGHTED


def npz_promising(elements):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive, archive.open("data.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (elements,)}
        numpy.lib.format.write_array_header_1_0(member, header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.mtx", "", "it is empty"),
        ("a.mtx", "3 3 1\n1 1 1\n", "doesn't begin with a %%MatrixMarket banner"),
        ("a.mtx", BANNER, "cut off before its size line"),
        ("a.mtx", MARKET[:-8], "cut off: its size line promises 3 entries, but it has 2"),
        ("a.mtx", MARKET[:-4], "cut off: line 6 is '2 2'"),
        ("a.mtx", MARKET + "1 1 1\n", "promises 3 entries, but it has 4"),
        ("a.mtx", MARKET.replace("1.5", "1,5"), "line 4 is '1 2 1,5'"),
        ("a.mtx", MARKET.replace("real", "pattern"), "the banner calls for `row column`"),
        ("a.mtx", MARKET.replace("real", "complex"), "values are complex"),
        ("a.mtx", MARKET.replace("3 1 -2", "4 1 -2"), "entry 2: Row index out of bounds"),
        ("a.mtx", MARKET.replace("3 1 -2", "3 0 -2"), "indices count from 1"),
        ("a.mtx", MARKET.replace("3 3 3", "3 -3 3"), "size line is '3 -3 3'"),
        ("a.mtx", BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", "both (2, 1) and (1, 2)"),
        ("a.mtx", BANNER.replace("general", "symmetric") + "2 3 1\n1 1 1\n", "has 2 rows and 3 columns"),
        ("a.mtx", BANNER + "2000000000 2 1\n1 1 1\n", "2000000000 rows and 2 columns, over the limit"),
        ("a.mtx", BANNER + "9 9 99999999999\n1 1 1\n", "99999999999 entries, over the limit"),
        ("a.mtx.gz", gzip.compress(f"{BANNER}9 9 999999999\n".encode()), "more than a file of"),
        ("a.mtx", "%%MatrixMarket matrix array real general\n40000 40000\n1\n", "more than a file of"),
        ("a.mtx.gz", gzip.compress(MARKET.encode())[:-12], "gzip stream ends early"),
        ("a.smtx", "3, 3, 3\n0 1 2 3\n1 1", "cut off"),
        ("a.smtx", "3, 3, 3\n0 1 2 3\n1 1 7\n", "row 2 has the column index 7"),
        ("a.smtx", "3, 3, 999999999\n0 1 2 3\n", "more than a file of"),
        ("a.npz", npz(scipy.sparse.eye_array(3).tocsr())[:-30], "cut off or damaged"),
        ("a.npz", npz(scipy.sparse.eye_array(3, dtype=complex).tocsr()), "values are complex"),
        ("a.npz", npz(scipy.sparse.coo_array((2**31 - 1, 1))), "over the limit"),
        ("a.npz", npz_promising(10**12), "promises 1000000000000 elements"),
        ("a.txt", "0 1 2\n1 2", "cut off: line 2"),
        ("a.txt", "0 1\n1 2 3\n", "line 2 is '1 2 3', but the first edge, on line 1, has 2 fields"),
        ("a.tsv", "1,000\t2\n", "'1,000' could be a decimal or thousands"),
        ("a.csv", "u,v,cost,length\n0,1,2,3\n", "the weight could be 'cost' or 'length'"),
        ("a.txt", "0 1\n# why\n1 -2\n", "line 3 is '1 -2', but nodes are whole numbers"),
        ("a.txt", "0 x\n1 2\n", "line 1 is '0 x'"),
        ("a.txt", "ann bob\nbob cy\n", "an edge is two node numbers"),
        ("a.txt", "0 99999999999\n", "over the limit"),
        ("a.txt", "# nothing\n", "lists no edges"),
        ("a.zip", zipped({"a.csv": "0,1", "b.csv": "1,2"}), "an archive that holds a.csv, b.csv"),
        ("a.zip", zipped({"a.mtx": MARKET})[:-30], "an archive that is cut off"),
        ("a.zip", zipped({"a.mtx": BANNER}), "a.mtx in this archive: it is cut off"),
        ("a.zip", zipped({"b.zip": DOWNLOADS["a.zip"]}), "another archive"),
        ("a.xlsx", zipped({"[Content_Types].xml": ""}), "save it as CSV"),
        ("a.tar", tar({"a.mtx": MARKET})[:530], "an archive that is cut off"),
        ("a.bin", b"\x89PNG\0\0", "NUL bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_is_refused_at_once_with_its_cause(load, name, content, cause):
    start = time.process_time()
    with pytest.raises(ValueError, match=f"{name}: .*{re.escape(cause)}"):
        load(name, content)
    assert time.process_time() - start < 1


def test_the_limit_can_be_set(load):
    with pytest.raises(ValueError, match="over the limit of 2"):
        load("a.mtx", MARKET, limit=2)
    assert load("a.mtx", MARKET, limit=3).shape == (3, 3)


def test_real_matrix_market_files_load_as_scipy_reads_them():
    folder = Path(os.environ.get("OPSMITH_DATA", "")) / "mtx-forms"
    if not folder.exists():
        pytest.skip("OPSMITH_DATA has no mtx-forms/")
    for path in [*folder.iterdir(), folder.parent / "cora.mtx.gz"]:
        expected = scipy.io.mmread(path, spmatrix=False)
        if expected.dtype.kind == "c":
            with pytest.raises(ValueError, match="complex"):
                ops.sparse.load(path)
        else:
            dense = expected if isinstance(expected, numpy.ndarray) else expected.toarray()
            assert numpy.array_equal(ops.sparse.load(path).to_dense(), dense, equal_nan=True), path.name
