"""Named memory terms by stage, one module for each framework. They hold no fitted figure."""
