"""Converts a checkpoint of scrimp's Trainer, Accelerator or LightningStrategy for torch.optim."""

import argparse
import pickle

from scrimp.integrations import export_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser("python -m scrimp.integrations", description=__doc__)
    parser.add_argument("checkpoint", help="its folder, or Lightning's .ckpt file")
    parser.add_argument("new_checkpoint", help="where to write the copy")
    parser.add_argument(
        "--trust",
        action="store_true",
        help="load a .ckpt with weights_only=False, running its code",
    )
    given = parser.parse_args()
    try:
        export_checkpoint(given.checkpoint, given.new_checkpoint, weights_only=not given.trust)
    except pickle.UnpicklingError as error:
        parser.error(f"{error}\nIf this is a Lightning checkpoint that you trust, add --trust")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
