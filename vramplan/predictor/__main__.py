"""`python -m vramplan.predictor` refits the shipped model from the shipped tables."""

from vramplan.predictor import Predictor
from vramplan.predictor.calibration import SHIPPED_FIT

if __name__ == "__main__":
    Predictor.fit().save(SHIPPED_FIT)
    print(f"Wrote {SHIPPED_FIT}")
