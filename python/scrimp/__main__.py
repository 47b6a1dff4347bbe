"""Prints the build, and checks every kernel against its reference on each device present."""

import argparse
import sys

import torch

from scrimp._ops import extension
from scrimp._selfcheck import CHECKS


def main() -> int:
    argparse.ArgumentParser("python -m scrimp", description=__doc__).parse_args()
    print(f"scrimp {extension.version}, under torch {torch.__version__}")
    print(
        f"CPU:  {extension.instruction_set()} in use, of {' '.join(extension.instruction_sets())}"
    )
    if extension.cuda_version:
        print(f"CUDA: built with {extension.cuda_version} for {extension.cuda_architectures}")
    else:
        print("CUDA: not in this build; rebuild with nvcc on the PATH to add it")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    failures = 0
    for device in (torch.device("cpu"), *gpus):
        print(
            f"\n{device}" + (f" ({torch.cuda.get_device_name(device)})" if device in gpus else "")
        )
        for name, check in CHECKS.items():
            torch.manual_seed(0)
            try:
                check(device)
                print(f"  ok      {name}")
            except (AssertionError, RuntimeError) as error:
                failures += 1
                print(f"  FAILED  {name}: {' '.join(str(error).split())}")
    if not gpus:
        print("\ntorch sees no GPU, so no CUDA kernel was checked.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
