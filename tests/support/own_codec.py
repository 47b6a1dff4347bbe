import torch

from scrimp.codecs import Codec


class Halves(Codec):
    """A codec as a user would write one."""

    def packet_bytes(self, size, dtype):
        return 2 * size

    def compress(self, x, key):
        return x.half().view(torch.uint8)

    def decompress(self, data, size):
        return data.view(torch.float16).float()
