// Package bench has the benchmarks that measure Spez beside its peers, on a server that is never
// what they wait for. It is a module of its own, so that no user of Spez inherits the peers.
package bench
