// Package soak holds only tests. They run all of Spez as real processes, abuse
// those, and then compare every destination with the writers' own ledger.
//
//	go test ./cmd/spez/internal/soak -v -timeout 1h -soak.duration 20m -soak.lease 9s -soak.seed 7
//	go test ./cmd/spez/internal/soak -v -timeout 1h -soak.plant -run Planted
//
// The seed fixes the dialect, the writes and the abuse, but not how they
// interleave.
//
// The emulator runs one transaction at a time, and slows as its history grows.
// Once a commit waits longer than half a lease, all of them time out and the soak
// fails for want of progress. So give a long run, or a busy machine, a longer lease.
package soak
