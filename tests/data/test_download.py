import hashlib

import pytest

from lit_ceq.data.download import download
from lit_ceq.errors import UserError

CONTENT = bytes(range(256)) * 4
MD5 = hashlib.md5(CONTENT).hexdigest()


def test_tries_mirrors_until_one_verifies(site, tmp_path):
    site.files = {"/wrong": b"<html>", "/right": CONTENT}
    urls, target = [f"{site.url}/{name}" for name in ("gone", "wrong", "right")], tmp_path / "a/b"
    download(urls, target, MD5)
    download(urls, target, MD5)
    assert target.read_bytes() == CONTENT
    assert site.requests == [("/gone", 0), ("/wrong", 0), ("/right", 0)]


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_continues_a_broken_download(site, tmp_path, serves_ranges):
    site.files, site.break_off_after, target = {"/file": CONTENT}, 300, tmp_path / "file"
    with pytest.raises(UserError, match="300 of 1024 bytes") as failure:
        download([f"{site.url}/file"], target)
    assert f"{site.url}/file" in str(failure.value)
    assert f"put a copy of the file at {target}" in str(failure.value)
    assert not target.exists()

    site.break_off_after, site.serves_ranges = None, serves_ranges
    download([f"{site.url}/file"], target)
    assert site.requests[-1] == ("/file", 300)
    assert target.read_bytes() == CONTENT


def test_recovers_when_killed_just_before_the_rename(site, tmp_path):
    site.files = {"/file": CONTENT}
    (tmp_path / ".file.download").write_bytes(CONTENT)
    download([f"{site.url}/file"], tmp_path / "file", MD5)
    assert (tmp_path / "file").read_bytes() == CONTENT


def test_verifies_a_copy_put_there_by_hand(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT[:-1])
    with pytest.raises(UserError, match="Delete or replace it"):
        download([], tmp_path / "file", MD5)
