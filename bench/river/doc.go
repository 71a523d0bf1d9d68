// Package river measures River on PostgreSQL beside Spez's queue on the Spanner emulator. It is
// a module of its own, so that programs which import Spez do not inherit River.
package river
