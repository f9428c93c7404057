"""Follows a bash script on paper to find the commands that it would run. Nothing is executed."""
