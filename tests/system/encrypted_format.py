"""A reader of encryption format 1, from docs/storage/store-wrappers.md. It must never change."""

import hashlib
import hmac
import struct

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

CHUNK = 65536


def data_key(folder, wrapping_key):
    record = max((folder / "stint-keys").iterdir(), key=lambda path: int(path.name)).read_bytes()
    body, digest = record[:-32], record[-32:]
    assert hashlib.sha256(body).digest() == digest
    magic, version, method, name_size, key_id = struct.unpack_from("<8sHBH16s", body)
    assert (magic, version, method) == (b"stintkey", 1, 1)
    name, wrapped = body[29 : 29 + name_size], body[29 + name_size :]
    key = AESGCM(wrapping_key).decrypt(wrapped[:12], wrapped[12:], None)
    assert hmac.digest(key, b"id:" + name, "sha256")[:16] == key_id
    return key


def decrypt(folder, name, wrapping_key):
    stored = (folder / name).read_bytes()
    magic, version, inverted, kind, length = struct.unpack_from("<8sHHIQ", stored)
    assert (magic, version, inverted) == (b"stintenc", 1, 0xFFFE)
    purpose = b"object:" + stored[:64] + name.encode()
    cipher = AESGCM(hmac.digest(data_key(folder, wrapping_key), purpose, "sha256"))
    assert cipher.decrypt(b"\xff" * 12, stored[64:80], None) == b""
    plain, at = b"", 80
    while at < len(stored):
        if kind == 1:
            size, nonce, place = CHUNK, (len(plain) // CHUNK).to_bytes(12, "little"), None
        else:
            size, inverted, nonce = struct.unpack_from("<II12s", stored, at)
            assert size ^ inverted == 0xFFFFFFFF
            place, at = struct.pack("<Q", len(plain)), at + 20
        plain += cipher.decrypt(nonce, stored[at : at + size + 16], place)
        at += size + 16
    assert length == (len(plain) if kind == 1 else 0)
    return plain
