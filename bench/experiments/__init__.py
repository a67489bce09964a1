"""The scripts behind the results in the manual."""
