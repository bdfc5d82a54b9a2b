from pathlib import Path

from samestep.tasks.exif.simulated import simulate_photos

DROPOUT = ["--dropout", "0.1"]


def flags(folder: Path) -> list[str]:
    """Four photos of each simulated camera, so that texts recur within a batch."""
    simulate_photos(folder / "photos", per_camera=4, size=48)
    return [
        *("--train_data", str(folder / "photos"), "--val_fraction", "0.15", "--tags", "Model", "ISO", "Sharpness"),
        *("--patch_size", "16", "--patches_per_photo", "2"),
        *("--agreement", "1", "--resave_share", "0.5", "--resize_share", "0.5", "--flip"),
    ]
