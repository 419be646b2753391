"""The labels on our images."""

#: The value of the `FORMAT` label.
FORMAT_VERSION = 1

FORMAT = "io.rocmimg.format"
NAME = "io.rocmimg.name"
ARCH = "io.rocmimg.arch"
#: The hash behind the immutable tag.
INPUTS = "io.rocmimg.inputs"
#: JSON: the versions of the protected packages.
VERSIONS = "io.rocmimg.versions"
#: JSON: the recipe's [run] and [smoke] tables.
LAUNCH = "io.rocmimg.launch"
#: Ids of the checks that did not run, separated by commas.
NOT_CHECKED = "io.rocmimg.not-checked"
#: "true" if the source was a working folder that differed from its commit, or else "false".
DIRTY = "io.rocmimg.dirty"
SKIPPED = "io.rocmimg.skipped"
#: Any base may carry this text. Images inherit it, and every report repeats it.
NOTICE = "io.rocmimg.notice"
