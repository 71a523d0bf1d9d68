package main

import (
	"regexp"
	"testing"
)

func TestVersionNeedsNoSettings(t *testing.T) {
	t.Parallel()
	out := newCLI(t, "POLL_RATE=soon").ok("version")
	if !regexp.MustCompile(`^spez \S+ \(go\S+, \w+/\w+\)\n$`).MatchString(out) {
		t.Errorf("got %q", out)
	}
}
