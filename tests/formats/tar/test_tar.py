"""Shards as they really are: every tar dialect, the odd but whole, and the broken."""

import bz2
import gzip
import io
import lzma
import tarfile

import pytest

import shardmix
from shardmix.config.storage import StorageConfig
from shardmix.formats.compression import zstd
from shardmix.formats.tar.samples import TarShard
from shardmix.storage.storage import Storage
from tests.support.data import everything, link, members_of, tar_bytes

pytestmark = pytest.mark.quick

PACKERS = {"gzip": gzip.compress, "zstd": zstd.compress, "xz": lzma.compress, "bzip2": bz2.compress}
LONG = "d" * 90 + "/" + "n" * 60
THREE = tar_bytes(members_of("a", range(3)))
END = 6 * 2048  # where the members of THREE end


def read(path, data, **settings):
    """The samples of a shard, which both ways of access must agree on."""
    path.write_bytes(data)
    found = []
    for access in (None, "sequential"):
        mix = shardmix.Mixer({"s": shardmix.Subset(path, access=access)}, 4, stop="once", shuffle=False, **settings)
        found.append([(s["__key__"], {k: v for k, v in s.items() if k[:2] != "__"}) for s in mix.samples()])
    assert found[0] == found[1]
    return found[0]


def rewritten(data, offset, field):
    """Change bytes of the first header, and mend its checksum."""
    header = bytearray(data[:512])
    header[offset : offset + len(field)], header[148:156] = field, b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + data[512:]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_dialects_agree_with_tarfile(tmp_path, format):
    data = tar_bytes(
        [(f"{LONG}.bin", b"x" * 513), ("é ü.txt", b""), ("b.bin", bytes(1024)), ("c.bin", b"c" * 300_000)], format
    )
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [(m.name[:-4], {m.name[-3:]: archive.extractfile(m).read()}) for m in archive]
    assert read(tmp_path / "a.tar", data) == expected


@pytest.mark.parametrize(
    ("offset", "field"),
    [
        (257, bytes(255)),
        (156, b"\0"),
        (124, b"\x80" + (2).to_bytes(11, "big")),
        (124, b"          2 "),
        (0, b"BZh.txt"),
    ],
    ids=["v7", "old type flag", "base 256", "spaces", "a name like bzip2's magic"],
)
def test_old_and_unusual_headers(tmp_path, offset, field):
    data = rewritten(tar_bytes([("a.txt", b"hi")], tarfile.USTAR_FORMAT), offset, field)
    assert [fields for _, fields in read(tmp_path / "a.tar", data)] == [{"txt": b"hi"}]


@pytest.mark.parametrize("packer", PACKERS)
def test_compression_goes_by_the_bytes(tmp_path, packer):
    packed = PACKERS[packer](THREE[:5000]) + PACKERS[packer](THREE[5000:])
    assert read(tmp_path / "packed.tar", packed) == read(tmp_path / "plain.tar.gz", THREE)
    with pytest.raises(shardmix.DataError, match=r"cut\.tar.*cut off"):
        read(tmp_path / "cut.tar", PACKERS[packer](THREE)[:-5])


ODD = {
    "macOS": (
        [("d/._a.jpg", b"!"), ("d/a.jpg", b"1"), ("d/.DS_Store", b"!"), ("d/._a.txt", b"!"), ("d/a.txt", b"2"),
         ("__MACOSX/d/a.jpg", b"!"), ("./__MACOSX/b.jpg", b"!")],
        [("d/a", {"jpg": b"1", "txt": b"2"})],
    ),
    "prefix and case": ([("./a.JPG", b"1"), ("./a.Seg.PNG", b"2")], [("./a", {"jpg": b"1", "seg.png": b"2"})]),
    "skipped": (
        [link("d.x", "", tarfile.DIRTYPE), ("README", b"!"), ("__meta__/a.txt", b"!"), ("d.x/a.txt", b"1")],
        [("d.x/a", {"txt": b"1"})],
    ),
    "hard links": (
        [("a.cls", b"7"), ("a.txt", b"1"), link("b.cls", "a.cls"), ("b.txt", b"2"), link("c.cls", "./b.cls"),
         link("c.txt", "b.txt")],
        [("a", {"cls": b"7", "txt": b"1"}), ("b", {"cls": b"7", "txt": b"2"}), ("c", {"cls": b"7", "txt": b"2"})],
    ),
    "repeated key": (
        [("a.txt", b"1"), ("b.txt", b"2"), ("a.txt", b"3")],
        [("a", {"txt": b"1"}), ("b", {"txt": b"2"}), ("a", {"txt": b"3"})],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", ODD)
def test_odd_but_whole(tmp_path, name):
    assert read(tmp_path / "my données [1].tar", tar_bytes(ODD[name][0])) == ODD[name][1]


def test_a_name_that_is_not_utf8(tmp_path):
    data = tar_bytes([("café.txt", b"1")], tarfile.GNU_FORMAT, "latin-1")
    assert read(tmp_path / "a.tar", data) == [("caf\udce9", {"txt": b"1"})]


def test_a_large_blocking_factor_is_no_damage(tmp_path):
    assert len(read(tmp_path / "a.tar", THREE.ljust(2**20, b"\0"))) == 3
    assert len(read(tmp_path / "b.tar", THREE.ljust(102400, b"\0"), limits={"padding_bytes": "100KiB"})) == 3


def test_joined_archives_are_all_read(tmp_path):
    data = tar_bytes([("a.txt", b"1")]) + tar_bytes([]) + tar_bytes([("a.txt", b"2"), ("b.txt", b"3")])
    assert read(tmp_path / "a.tar", data) == [("a", {"txt": b"1"}), ("a", {"txt": b"2"}), ("b", {"txt": b"3"})]


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_that_would_be_lost_is_refused(tmp_path, kind):
    data = tar_bytes([("a.txt", b"1"), link("b.txt", "a.txt", kind)])
    with pytest.raises(shardmix.ConfigError, match=r"a\.tar: it has .* links.*skip_links: true"):
        read(tmp_path / "a.tar", data)
    for access in ("seek", "sequential"):
        with pytest.raises(shardmix.ConfigError, match="skip_links: true"):
            everything(tmp_path / "a.tar", {"on_error": "substitute"}, samples_per_shard=1, access=access)
    assert len(read(tmp_path / "a.tar", data, limits={"skip_links": True})) == 1


BROKEN = {
    "no end marker": (THREE[:END], "cut off in or after 'a_00002.txt'"),
    "half an end marker": (THREE[: END + 512], "cut off inside its end marker"),
    "damaged header": (THREE[:5130] + b"!" + THREE[5131:], "header at byte 5120 is corrupt"),
    "zeroed header": (THREE[:4096] + bytes(512) + THREE[4608:], "is corrupt"),
    "damaged PAX record": (
        tar_bytes([("é.txt", b"")]).replace(b"15 path", b"51 path"),
        "PAX header at byte 0 is corrupt",
    ),
    "rubbish after the end": (THREE + b"x" * 600, "is corrupt"),
    "zeros to the end": (THREE[:4096] + bytes(40960 - 4096), "only zeros"),
    "zeros in the middle": (THREE[:4096] + bytes(5 * 4096) + THREE[4096:], "only zeros"),
    "unsorted": (
        tar_bytes([("a.jpg", b""), ("b.jpg", b""), ("a.cls", b""), ("b.cls", b"")]),
        "not sorted.*--sort=name",
    ),
    "repeated field": (tar_bytes([("a.jpg", b""), ("a.JPG", b"")]), "'a' has the field 'jpg' twice"),
    "dangling link": (tar_bytes([("a.txt", b""), link("a.cls", "z.cls")]), "hard link to no earlier file"),
    "HTML": (b"<!DOCTYPE html><html>403 Forbidden</html>" * 50, "HTML.*Download it again"),
    "LFS": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "empty": (b"", "empty"),
    "escape codes": (tar_bytes([("\x1b[2J.a", b""), ("\x1b[2J.A", b"")]), r"x1b\[2J"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_shards_are_named_with_the_cause(tmp_path, name):
    (tmp_path / "bad.tar").write_bytes(BROKEN[name][0])
    with pytest.raises(shardmix.DataError, match=rf"subset 's'.*bad\.tar.*{BROKEN[name][1]}") as caught:
        shardmix.Mixer({"s": tmp_path / "bad.tar"})
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("payloads", [False, True])
def test_a_cut_anywhere_is_noticed(tmp_path, payloads):
    for length in [*range(0, END + 1024, 512), *range(1, END + 1024, 97)]:
        (tmp_path / "a.tar").write_bytes(THREE[:length])
        with pytest.raises(shardmix.DataError, match=r"cut off|empty"):
            list(TarShard(Storage({}, StorageConfig()), str(tmp_path / "a.tar")).samples(payloads))


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        (tar_bytes([("a.bin", bytes(5000))]), "member_bytes"),
        (tar_bytes([("n" * 5000 + ".bin", b"")]), "pax_bytes"),
        (gzip.compress(tar_bytes([("a.bin", bytes(900_000))])), "shard_bytes"),
    ],
    ids=["member", "pax", "shard"],
)
def test_limits_refuse_and_can_be_raised(tmp_path, data, limit):
    with pytest.raises(shardmix.DataError, match=f"limits.{limit}"):
        read(tmp_path / "a.tar", data, limits={limit: 4000})
    assert len(read(tmp_path / "a.tar", data, limits={limit: "1MB"})) == 1


def test_a_huge_claimed_size_is_refused_without_reading(tmp_path):
    data = rewritten(tar_bytes([("a.txt", b"hi")], tarfile.GNU_FORMAT), 124, b"\x80" + (2**60).to_bytes(11, "big"))
    with pytest.raises(shardmix.DataError, match=r"limits\.member_bytes"):
        read(tmp_path / "a.tar", data)
