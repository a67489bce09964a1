"""Runs the code of a released commit."""


def code_of(release, prelude=""):
    """The options with which a job runs the released script on the released common.py."""
    check = f"import common\nassert common.__file__ == {str(release / 'common.py')!r}, common.__file__\n"
    return {"root": release, "prelude": check + prelude}
