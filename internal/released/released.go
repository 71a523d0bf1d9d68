// Package released holds what Spez offers to the list of what it has released.
// A list only grows: no flag of a test takes a line out of it.
package released

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// Check fails if a line of the file is not among those offered, which would break
// a user. It also fails for an offer that the file lacks, so that each new promise
// is made on purpose. With SPEZ_RELEASE set it adds those to the file instead.
func Check(t *testing.T, file string, offered []string) {
	t.Helper()
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	listed := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	for _, line := range missing(listed, offered) {
		t.Errorf("released, and now changed or gone: %s", line)
	}
	added := missing(offered, listed)
	if os.Getenv("SPEZ_RELEASE") != "" {
		all := slices.Sorted(slices.Values(append(listed, added...)))
		if err := os.WriteFile(file, []byte(strings.Join(all, "\n")+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		return
	}
	for _, line := range added {
		t.Errorf("new; if it is to last, run this test with SPEZ_RELEASE=1: %s", line)
	}
}

func missing(lines, from []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(from, line) })
}
