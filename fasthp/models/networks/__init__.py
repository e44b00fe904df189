"""Networks that read coordinates through an encoding. Each file has one, behind `Encoding`."""
