"""Reads checkpoints by docs/checkpoint-format.md alone, with none of zerod's code."""

import json

import torch
import xxhash
from safetensors import safe_open


def manifest_of(path):
    return json.loads((path / "manifest.json").read_text())


def checksum_of(manifest):
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(body, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return xxhash.xxh3_64_hexdigest(text.encode())


def rewrite_manifest(path, change):
    """As an attacker would, with a valid checksum."""
    manifest = manifest_of(path)
    change(manifest)
    manifest["checksum"] = checksum_of(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


def read_slot(path, slot):
    """Under every name, in the job's order."""
    manifest, values = manifest_of(path), {}
    assert manifest["checksum"] == checksum_of(manifest)
    for tensor in manifest["tensors"]:
        if pieces := tensor["slots"].get(slot):
            flat = torch.cat([_read_piece(path, piece).reshape(-1) for piece in pieces])
            for name in (tensor["name"], *tensor["aliases"]):
                values[name] = flat.reshape(tensor["shape"])
    return dict(sorted(values.items()))


def _read_piece(path, piece):
    with safe_open(path / piece["file"], "pt") as file:
        values = file.get_tensor(piece["key"])
    assert list(values.shape) == piece["extent"]
    raw = values.reshape(-1).view(torch.uint8).numpy()
    assert xxhash.xxh3_64_hexdigest(raw) == piece["checksum"]
    return values


def flip_a_bit(file, offset=-1):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def names_in(path):
    return sorted(entry.name for entry in path.iterdir())
