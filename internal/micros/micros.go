// Package micros fits Spanner's timestamps to destinations that keep only microseconds.
package micros

import "strings"

// Cut returns an RFC 3339 time in UTC with at most six digits of fraction, and whether it is the same time.
func Cut(timestamp string) (cut string, exact bool) {
	const length = len("2006-01-02T15:04:05.000000")
	if len(timestamp) <= length+len("Z") {
		return timestamp, true
	}
	return timestamp[:length] + "Z", strings.Trim(timestamp[length:], "0Z") == ""
}
