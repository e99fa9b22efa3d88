"""Stand-ins for mounted buckets, with the errors that their sources and docs give."""

import builtins
import errno
import os


def _refuse_renames(patch, number, concerns):
    def refusing(real):
        def rename(source, target, **options):
            if concerns(source):
                raise OSError(number, os.strerror(number), os.fspath(source))
            return real(source, target, **options)

        return rename

    for name in ("rename", "replace"):
        patch.setattr(os, name, refusing(getattr(os, name)))


def mountpoint_s3(patch):
    _refuse_renames(patch, errno.ENOSYS, lambda source: True)


def gcsfuse(patch):
    """On a flat bucket. Here every exclusive create of an existing file counts as a lost race."""
    _refuse_renames(patch, errno.EMFILE, os.path.isdir)
    real = builtins.open

    def open_(path, *args, **options):
        try:
            return real(path, *args, **options)
        except FileExistsError:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE)) from None

    patch.setattr(builtins, "open", open_)


def no_exclusive_create(patch):
    """Ranks that race to create a file all succeed."""
    real = builtins.open

    def open_(path, mode="r", *args, **options):
        return real(path, mode.replace("x", "w"), *args, **options)

    patch.setattr(builtins, "open", open_)
