"""The operations of a fit, on either back end."""
