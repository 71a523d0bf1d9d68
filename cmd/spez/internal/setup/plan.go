// Package setup works out what the settings need in Google Cloud, and either
// creates it or prints the commands that would.
package setup

import (
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"
)

// stepTimeout is long, because Spanner can take minutes over a schema change.
const stepTimeout = 15 * time.Minute

// Step is one thing that must exist.
type Step struct {
	// What names it, as in "topic Orders".
	What string
	// Commands are the shell commands that make it. See [Command].
	Commands []string
	// Apply makes it, and is safe to repeat and to race. A step without Apply,
	// such as a grant, is only ever printed.
	Apply func(context.Context) error
	// Optional steps are printed as comments.
	Optional bool
}

// Plan is steps in the order in which they must be taken.
type Plan []Step

// Apply takes the steps, and writes a line to w for each.
func (p Plan) Apply(ctx context.Context, w io.Writer) error {
	for _, step := range p {
		if step.Apply == nil {
			continue
		}
		stepCtx, cancel := context.WithTimeout(ctx, stepTimeout)
		err := step.Apply(stepCtx)
		if cancel(); err != nil {
			return fmt.Errorf("%s: %w", step.What, err)
		}
		if _, err := fmt.Fprintln(w, "ready:", step.What); err != nil {
			return err
		}
	}
	return nil
}

// retry goes before a command that uses an account or a role just made, which
// IAM may not know for a minute or more. It tries for three.
const (
	retry       = "retry "
	defineRetry = `retry() { for try in 1 2 3 4 5 6 7 8 9; do "$@" && return; sleep 20; done; "$@"; }`
)

// Script returns the plan as a shell script.
func (p Plan) Script() string {
	var blocks []string
	for _, step := range p {
		if len(step.Commands) == 0 {
			continue
		}
		block := comment(step.What)
		if slices.ContainsFunc(step.Commands, func(c string) bool { return strings.HasPrefix(c, retry) }) {
			block += "\n" + defineRetry // in each block, so that one can be copied alone
		}
		for _, command := range step.Commands {
			if step.Optional {
				command = comment(command)
			}
			block += "\n" + command
		}
		blocks = append(blocks, block+"\n")
	}
	return strings.Join(blocks, "\n")
}

func comment(text string) string { return "# " + strings.ReplaceAll(text, "\n", "\n# ") }

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// Command joins words into a shell command, quoting those that need it.
func Command(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		if quoted[i] = word; !plainWord.MatchString(word) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}
