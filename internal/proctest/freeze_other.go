//go:build !unix

package proctest

// Freeze skips the test: only Unix can suspend a process.
func (p *Process) Freeze() { p.t.Skip("cannot suspend a process on this system") }

// Thaw undoes Freeze.
func (p *Process) Thaw() {}
