"""Turns a model's linear layers into `Int8Linear`.

choice.py       says which layers are quantized, and why each other one is not
readers.py      finds the layers whose weight some other module's code reads
conversion.py   puts the new layers in place of the old ones
pretrained.py   keeps transformers from taking the codes for float weights
"""
