"""A plan as one self-contained page: no script, no font and no request to anywhere."""

from vramplan.report.page import render_page

__all__ = ["render_page"]
