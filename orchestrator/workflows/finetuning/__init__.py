"""`finetune`: from labelled images to a backbone that `train` can use."""
