"""The help texts of `predict`, on a workstation and on a board. This imports no NumPy, so that `--help` is quick."""

HELP = {
    "files": "Images, .npy or .npz arrays, or directories of them.",
    "top": "How many classes to print for each image.",
    "json": "Print a JSON object on each line, with the raw scores.",
    "classes": "The class names, comma-separated, in place of the model's.",
    "threshold": 'The confidence, from 0 to 1, below which the answer is "unknown", in place of the model\'s.',
    "channels": "The position of an array's channel axis, where its shape allows both.",
    "input_scale": "The model sees each value times this, such as 1/255 for one that was trained on 0 to 1.",
    "mean": "Subtracted after scaling: one value, or one for each channel. It implies --input-scale 1/255.",
    "std": "Divides after --mean, as in torchvision's Normalize. It implies --input-scale 1/255.",
}
