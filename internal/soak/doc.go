// Package soak holds only tests. They run all of Spez as real processes, abuse
// those, and then compare every destination with the writers' own ledger.
//
//	go test ./internal/soak -v -timeout 1h -soak.duration 20m -soak.seed 7
//	go test ./internal/soak -v -timeout 1h -soak.plant -run Planted
//
// The seed fixes the dialect, the writes and the abuse, but not how they
// interleave.
package soak
