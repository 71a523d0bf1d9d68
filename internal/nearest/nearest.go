// Package nearest fits Spanner's names and values to copies that cannot take them as they are.
package nearest

import (
	"crypto/sha256"
	"fmt"
	"strings"
)

// The columns that Spez adds to a copy's tables. No source column gets their names.
const (
	// IDColumn holds the ID of a row's last change.
	IDColumn = "_spez_id"
	// ExactColumn holds, by column, the values of which the row has only the nearest.
	ExactColumn = "_spez_exact"
)

// Time returns an RFC 3339 time in UTC with at most six digits of fraction, and whether it is the same time.
func Time(timestamp string) (cut string, exact bool) {
	const length = len("2006-01-02T15:04:05.000000")
	if len(timestamp) <= length+len("Z") {
		return timestamp, true
	}
	return timestamp[:length] + "Z", strings.Trim(timestamp[length:], "0Z") == ""
}

// Name returns the name that stands for one which a copy cannot take: as much of a spelling that it can
// take as fits into so many bytes, and a hash of the original. Names are stored, so this can never change.
func Name(original, spelling string, maxBytes int) string {
	suffix := fmt.Sprintf("_%.4x", sha256.Sum256([]byte(original)))
	kept := spelling[:min(len(spelling), maxBytes-len(suffix))]
	return strings.ToValidUTF8(kept, "") + suffix
}
