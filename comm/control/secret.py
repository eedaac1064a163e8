"""HIGHBALL_SECRET: proof that a process belongs to the job. It encrypts nothing."""

import hashlib
import hmac
import secrets

import torch

from highball.comm.transport.group import Group, gathered
from highball.common.errors import PeerError

_ITERATIONS = 100_000  # Anyone can read signatures from the store, so guessing the secret must be slow.
_SIZE = 16


class Secret:
    """Without a text, everything passes."""

    def __init__(self, text: str | None = None, job: str = "") -> None:
        salt = f"highball/{job}".encode()
        self._key = text and hashlib.pbkdf2_hmac("sha256", text.encode(errors="surrogateescape"), salt, _ITERATIONS)
        self.fingerprint = self._mac(b"fingerprint").hex()

    def sign(self, name: str, value: bytes) -> bytes:
        return self._mac(name.encode(), value) + value

    def opened(self, name: str, signed: bytes) -> bytes | None:
        value = signed[_SIZE:] if self._key else signed
        return value if hmac.compare_digest(self.sign(name, value), signed) else None

    def challenge(self, group: Group, device: torch.device) -> None:
        """Whoever is at the other end of each connection must answer for a fresh number, before it gets any data."""
        if not self._key:
            return

        def tensor(data: bytes) -> torch.Tensor:
            return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)

        def answer(sender: int, receiver: int) -> torch.Tensor:
            return tensor(self._mac(b"challenge", bytes(numbers[receiver].tolist()), b"%d %d" % (sender, receiver)))

        numbers = gathered(tensor(secrets.token_bytes(_SIZE)), group)
        theirs = {peer: tensor(bytes(_SIZE)) for peer in group.peers}
        group.exchange({peer: answer(group.index, peer) for peer in group.peers}, theirs).wait()
        for peer, given in theirs.items():
            if not torch.equal(given, answer(peer, group.index)):
                raise PeerError(f"What connected as rank {group.ranks[peer]} does not have this job's HIGHBALL_SECRET.")

    def _mac(self, *parts: bytes) -> bytes:
        message = b"".join(b"%d:%b" % (len(part), part) for part in parts)
        return hmac.digest(self._key, message, "sha256")[:_SIZE] if self._key else b""
