import fuzz
import pytest
import safetensors
import safetensors.torch
from support.files import CODES, noise, raw_bytes, write, write_raw

from warmload import CheckpointError, load_file
from warmload.formats.header import read_header
from warmload.system.identity import FileIdentity


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": list(offsets)}


def test_offsets_and_metadata_agree_with_safetensors(tmp_path):
    tensors = {code: noise(3, 5, dtype=dtype) for dtype, code in CODES.items()}
    safetensors.torch.save_file(tensors, path := tmp_path / "a.safetensors", {"title": "模型"})
    header, data = read_header(FileIdentity.of(path)), path.read_bytes()
    assert header.metadata == {"title": "模型"}
    assert {name: data[t.start : t.end] for name, t in header.tensors.items()} == {
        name: raw_bytes(tensor) for name, tensor in safetensors.torch.load_file(path).items()
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (bytes(4096), "unfinished download"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b'{"error": "not found"}', "JSON text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(60), "zip archive"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "pickle"),
        (b"GGUF\x03\0\0\0" + bytes(60), "GGUF"),
        ((5000).to_bytes(8, "little") + b'{"a":'.ljust(6000, b"\0"), "header ends in zeros"),
        ((10**9).to_bytes(8, "little") + b'{"a":', "larger than 100 MB"),
        (b"plain words", "not a safetensors file"),
        ((5000).to_bytes(8, "little") + b'{"a":', "ends inside its header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_and_left_alone(tmp_path, content, cause):
    (path := tmp_path / "a.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"a\.safetensors .*{cause}"):
        load_file(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b'{"a": ', "not valid JSON"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        ({"a": 1}, "does not describe a tensor"),
        ({"a": entry(dtype="F13")}, "unknown dtype"),
        ({"a": entry(shape=[-1])}, "impossible shape"),
        ({"a": entry(shape=[True])}, "impossible shape"),
        ({"a": entry(offsets=[0])}, "impossible offsets"),
        ({"a": entry(shape=[2])}, "does not match its offsets"),
        ({"a": entry(), "b": entry(offsets=[2, 6])}, "overlaps"),
        ({"a": entry(offsets=[4, 8])}, "gap"),
        ({"__metadata__": {"a": 1}}, "metadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header_is_explained(tmp_path, header, cause):
    with pytest.raises(CheckpointError, match=cause):
        load_file(write_raw(tmp_path / "a.safetensors", header, bytes(8)))


def test_metadata_may_repeat_a_key(tmp_path):
    path = write_raw(tmp_path / "a.safetensors", b'{"__metadata__": {"a": "1", "a": "2"}}')
    assert read_header(FileIdentity.of(path)).metadata == {"a": "2"}


def test_a_truncated_file_says_how_much_is_missing(tmp_path):
    path = write(tmp_path / "a.safetensors", {"a": noise(10_000)})
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(CheckpointError, match="truncated: 3 kB of 20 kB are missing"):
        load_file(path)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(CheckpointError, match="was not found"):
        load_file(tmp_path / "gone.safetensors")
    with pytest.raises(CheckpointError, match="is a folder"):
        load_file(tmp_path)


@pytest.mark.parametrize("parser", [fuzz.headers, fuzz.indexes, fuzz.gguf_headers])
def test_a_quick_round_of_the_fuzzer(parser):
    outcomes = parser(count=4000, seed=0)
    assert min(outcomes["accepted"], outcomes["refused"]) > 100


def test_a_known_header_is_parsed_again_only_if_its_bytes_differ(tmp_path):
    file = FileIdentity.of(path := write(tmp_path / "a.safetensors", {"a": noise(4)}))
    assert read_header(file) is read_header(file)
    write(path, {"b": noise(4)})
    assert list(read_header(file).tensors) == ["b"]  # Even where a file system shows no change.
