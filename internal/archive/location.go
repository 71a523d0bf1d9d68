// Package archive is the stored form of the archive: where objects go, and what
// is in them. The function and the rolling writer share it, so it must link
// nothing that the function does not need.
package archive

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

const (
	tableKey     = "spez_table="
	dateKey      = "spez_date="
	poisonFolder = "spez_poison/"

	// With these two, a name stays under Cloud Storage's 1,024 bytes.
	maxPrefixBytes = 400
	maxTableBytes  = 500
)

var bucketName = regexp.MustCompile(`^[a-z0-9][-a-z0-9_.]{1,220}[a-z0-9]$`)

// Location is where an archive is.
type Location struct {
	Bucket string
	// Prefix is empty, or ends with a slash.
	Prefix string
}

// ParseLocation reads gs://bucket/prefix. The scheme and the prefix may be left out.
func ParseLocation(text string) (Location, error) {
	bucket, prefix, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(text), "gs://"), "/")
	prefix = strings.TrimRight(prefix, "/")
	var problem string
	switch {
	case text == "":
		return Location{}, errors.New("no bucket is named: write gs://bucket or gs://bucket/prefix")
	case strings.HasSuffix(bucket, ":"):
		problem = "only Cloud Storage will do"
	case !bucketName.MatchString(bucket) || slices.ContainsFunc(strings.Split(bucket, "."), func(part string) bool { return part == "" || len(part) > 63 }):
		problem = "a bucket's name has 3 to 63 lower-case letters, digits, dashes, underscores and dots"
	case prefix == "":
		return Location{Bucket: bucket}, nil
	case len(prefix) > maxPrefixBytes:
		problem = fmt.Sprintf("the prefix is over %d bytes", maxPrefixBytes)
	case !utf8.ValidString(prefix) || strings.ContainsAny(prefix, "#[]*?") || strings.ContainsFunc(prefix, unicode.IsControl):
		problem = "the prefix cannot hold control characters or any of #[]*?"
	case slices.ContainsFunc(strings.Split(prefix, "/"), func(part string) bool { return part == "" || part == "." || part == ".." }):
		problem = `the prefix cannot have a folder that is empty, "." or ".."`
	default:
		return Location{Bucket: bucket, Prefix: prefix + "/"}, nil
	}
	return Location{}, fmt.Errorf("%.100q is not gs://bucket or gs://bucket/prefix: %s", text, problem)
}

// String returns the form that [ParseLocation] reads.
func (l Location) String() string { return strings.TrimSuffix(l.URL(l.Prefix), "/") }

// URL returns the gs:// address of an object, given its whole name.
func (l Location) URL(object string) string { return "gs://" + l.Bucket + "/" + object }

// Folder returns the folder of a table's events of one day in UTC.
func (l Location) Folder(table string, day time.Time) string {
	return l.Prefix + tableKey + url.QueryEscape(table) + "/" + dateKey + day.UTC().Format(time.DateOnly) + "/"
}

// TableOf returns the table of a folder directly under the prefix, if it is a table's.
func (l Location) TableOf(folder string) (table string, ok bool) {
	escaped, ok := strings.CutPrefix(folder, l.Prefix+tableKey)
	table, err := url.QueryUnescape(strings.TrimSuffix(escaped, "/"))
	return table, ok && err == nil
}

// DayOf returns the day of a folder directly under a table's, if it is a day's.
func DayOf(tableFolder, folder string) (day time.Time, ok bool) {
	day, err := time.Parse(dateKey+time.DateOnly+"/", strings.TrimPrefix(folder, tableFolder))
	return day, err == nil
}

// Day returns the start of t's day in UTC.
func Day(t time.Time) time.Time { return t.UTC().Truncate(24 * time.Hour) }

// hashName turns anything into a name that is harmless in a path, and that
// spreads evenly over Cloud Storage's key space.
func hashName(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:16])
}
