package event

import (
	"crypto/sha256"
	"encoding/binary"
	"hash/crc32"
	"time"
)

// An ID is four fixed-width numbers in base 32: a hash of the row, the commit
// time, the place in the transaction, and a hash of the transaction. The order
// makes one row's IDs share a prefix and sort by commit, so an archive can be
// replayed in order from its IDs alone.
const (
	rowLen   = 20
	secLen   = 8
	nanoLen  = 6
	placeLen = 2
	txnLen   = 4
	idLen    = rowLen + secLen + nanoLen + placeLen + txnLen

	digits = "0123456789abcdefghijklmnopqrstuv"

	// A snapshot read at time T has seen every change committed at T.
	snapshotPlace = 1<<(5*placeLen) - 1
	yearOneToUnix = 62135596800
)

// Change holds the facts that fix an event's ID.
type Change struct {
	// Database is the source's full name, projects/P/instances/I/databases/D.
	Database string
	// Table is the table's name, as in [Event].
	Table string
	// Key is the row's primary key, in an encoding that is unique to it.
	Key []byte
	// CommitTime is as in [Event].
	CommitTime time.Time
	// TransactionID tells apart two transactions that commit to one row at one
	// time. It is empty for a scan.
	TransactionID string
	// Place counts the changes that the transaction made to the row before this one.
	Place int
	// Snapshot marks a row that was read, not changed, at CommitTime.
	Snapshot bool
}

// NewID returns the ID of a change: 40 digits and lower-case letters.
func NewID(c Change) string {
	in := make([]byte, 0, 256)
	in = append(append(in, c.Database...), 0)
	in = append(append(in, c.Table...), 0)
	row := sha256.Sum256(append(in, c.Key...))

	place := c.Place
	if c.Snapshot {
		place = snapshotPlace
	}
	var txn uint32
	if c.TransactionID != "" {
		txn = crc32.ChecksumIEEE([]byte(c.TransactionID))
	}

	var id [idLen]byte
	rest := putDigits(id[:], binary.BigEndian.Uint64(row[:]), rowLen/2)
	rest = putDigits(rest, binary.BigEndian.Uint64(row[8:]), rowLen/2)
	rest = putDigits(rest, uint64(c.CommitTime.Unix()+yearOneToUnix), secLen)
	rest = putDigits(rest, uint64(c.CommitTime.Nanosecond()), nanoLen)
	rest = putDigits(rest, uint64(place), placeLen)
	putDigits(rest, uint64(txn), txnLen)
	return string(id[:])
}

// putDigits writes the last n base-32 digits of v at the start of dst, and returns the rest.
func putDigits(dst []byte, v uint64, n int) []byte {
	for i := n - 1; i >= 0; i, v = i-1, v>>5 {
		dst[i] = digits[v&31]
	}
	return dst[n:]
}
