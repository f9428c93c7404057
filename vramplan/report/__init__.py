"""A plan as one self-contained page: no script, no font and no request to anywhere."""
