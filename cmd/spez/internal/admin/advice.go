package admin

import (
	"regexp"
	"strings"
)

var (
	// command finds a command in a text, where it stands in backquotes.
	command = regexp.MustCompile("`spez [^`]*`")
	// exempt matches the commands that name their own subject or are of no feed, and those that
	// would give the feed the shell's settings, which may be another feed's.
	exempt = regexp.MustCompile("^`spez (feeds|queue|archive|console|dev|demo|run|switch)\\b|--feed-name")
)

// Aim adds a feed's flags to the commands in a text. Pasted into a shell, they then act on that feed,
// whichever one the shell's own settings name.
func Aim(text, flags string) string {
	if flags == "" {
		return text
	}
	return command.ReplaceAllStringFunc(text, func(found string) string {
		if exempt.MatchString(found) {
			return found
		}
		return strings.TrimSuffix(found, "`") + " " + flags + "`"
	})
}

// PauseFix says how a feed's pause ends, and by when it must.
func PauseFix(f Feed) string {
	fix := "resume it with `spez feeds resume " + f.ID + "`"
	if f.Source != "scan" {
		fix += ", before its changes are older than the stream's retention"
	}
	return fix
}

// GapFix says how the gaps of a table, or of --all, are closed.
func GapFix(table string) string {
	return "mend the cause and run `spez gaps resend " + table + "`, " +
		"or accept the loss with `spez gaps dismiss " + table + "`"
}
