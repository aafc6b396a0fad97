"""The precision claims on pretrained models: small tasks, and the runs that a rig makes of them."""
