"""Classification of image and array files, for `bitfold predict` and for the same command on a board."""
