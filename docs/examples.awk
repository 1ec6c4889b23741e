# SPDX-License-Identifier: GPL-2.0
# Gathers the examples of doc comments and Markdown pages into one crate, since the kernel runs
# doctests only for its own. Each is a list of items, and may hide a line with "# ".

BEGIN {
	print "//! The examples of the documentation."
	print "#![allow(dead_code)]"
}

FILENAME ~ /\.rs$/ && !sub(/^[ \t]*\/\/[\/!] ?/, "") { next }

/^```/ {
	if (copying)
		print "}"
	copying = !fenced && $0 == (FILENAME ~ /\.rs$/ ? "```" : "```rust")
	fenced = !fenced
	if (copying)
		printf "// %s:%d\nmod example_%d {\n", FILENAME, FNR, ++count
	next
}

copying {
	sub(/^# /, "")
	print
}

END { exit !count }
