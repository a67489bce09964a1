"""A folder in which a rename is a copy and a deletion of each file, and can be cut short anywhere."""

import random
import shutil


def slow_rename(may_die):
    def rename(source, target):
        files = sorted(path for path in source.rglob("*") if path.is_file())
        random.Random(target.name).shuffle(files)
        for file in files:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            may_die(source)
            shutil.copyfile(file, copy)
            may_die(source)
            file.unlink()
        shutil.rmtree(source)
        return target

    return rename
