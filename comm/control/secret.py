"""Authenticates the processes of a job with the shared secret HIGHBALL_SECRET. Nothing is encrypted."""

import hashlib
import hmac
import secrets

import torch

from highball.comm.transport.group import Group, gathered
from highball.common.errors import PeerError

_ITERATIONS = 100_000  # Anyone can read signatures from the store, so guessing the secret must be slow.
_MAC_BYTES = 16


class Secret:
    """Signs and verifies values with an HMAC. If no secret is set, nothing is signed and every check passes."""

    def __init__(self, text: str | None = None, job: str = "") -> None:
        salt = f"highball/{job}".encode()
        self._key = text and hashlib.pbkdf2_hmac("sha256", text.encode(errors="surrogateescape"), salt, _ITERATIONS)
        self.fingerprint = self._mac(b"fingerprint").hex()

    def sign(self, name: str, value: bytes) -> bytes:
        """Return the value prefixed by its signature, which also covers the name that it is stored under."""
        return self._mac(name.encode(), value) + value

    def opened(self, name: str, signed: bytes) -> bytes | None:
        """Verify the result of `sign`. Return the value, or None if the signature is wrong."""
        value = signed[_MAC_BYTES:] if self._key else signed
        return value if hmac.compare_digest(self.sign(name, value), signed) else None

    def challenge(self, group: Group, device: torch.device) -> None:
        """Authenticate every peer of a new group by challenge and response, before any data is sent to it."""
        if not self._key:
            return

        def tensor(data: bytes) -> torch.Tensor:
            return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)

        def answer(sender: int, receiver: int) -> torch.Tensor:
            return tensor(self._mac(b"challenge", bytes(nonces[receiver].tolist()), b"%d %d" % (sender, receiver)))

        nonces = gathered(tensor(secrets.token_bytes(_MAC_BYTES)), group)
        received = {peer: tensor(bytes(_MAC_BYTES)) for peer in group.peers}
        group.exchange({peer: answer(group.index, peer) for peer in group.peers}, received).wait()
        for peer, response in received.items():
            if not torch.equal(response, answer(peer, group.index)):
                raise PeerError(f"What connected as rank {group.ranks[peer]} does not have this job's HIGHBALL_SECRET.")

    def _mac(self, *parts: bytes) -> bytes:
        message = b"".join(b"%d:%b" % (len(part), part) for part in parts)
        return hmac.digest(self._key, message, "sha256")[:_MAC_BYTES] if self._key else b""
