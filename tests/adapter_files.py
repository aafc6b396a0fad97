"""The weights in an adapter's folder, whichever form its LoRA has."""


def weights_file(folder):
    [file] = folder.glob("*.safetensors")
    return file


def weights(folder):
    return weights_file(folder).read_bytes()
