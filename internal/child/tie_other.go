//go:build !linux

package child

import "os/exec"

// Only Linux can signal a process when its parent dies.
func tieToParent(*exec.Cmd) {}
