"""HEALPix maps in FITS files."""
