package config

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spez/spez/internal/archive"
)

// A parser's error says what a right value looks like. The caller adds the
// setting, the value and where it came from.

var (
	resourceID   = matching(`[A-Za-z0-9][\w.:-]*`, "use the bare ID, of letters, digits, - and _")
	databaseName = matching(`(projects/[\w.:-]+/instances/[\w-]+/databases/)?[\w-]+`, "use a database ID, or projects/P/instances/I/databases/D")
	sqlName      = matching("[^\\s,;'\"`]+", "use one name, with no quotes or spaces")
	namespace    = matching(`[A-Za-z_]\w*(\.[A-Za-z_]\w*)*`, "use names of letters, digits and _, joined by dots")
	email        = matching(`[\w.+-]+@[\w.-]+`, "use an address such as NAME@PROJECT.iam.gserviceaccount.com")
	label        = matching(`[A-Za-z0-9][\w.+-]{0,127}`, "use up to 128 letters, digits, dots, - and _")

	boolean = oneOf(map[string]bool{"true": true, "yes": true, "on": true, "1": true, "false": false, "no": false, "off": false, "0": false})

	// HOCON writes a quantity as a number, perhaps a space, and a unit.
	quantity  = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([A-Za-z]*)$`)
	timeUnits = map[string]float64{
		"ms": 1e6, "milli": 1e6, "millis": 1e6, "millisecond": 1e6, "milliseconds": 1e6,
		"s": 1e9, "second": 1e9, "seconds": 1e9, "m": 60e9, "minute": 60e9, "minutes": 60e9,
		"h": 3600e9, "hour": 3600e9, "hours": 3600e9, "d": 86400e9, "day": 86400e9, "days": 86400e9,
	}
	sizeUnits = map[string]float64{
		"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9,
		"k": 1 << 10, "ki": 1 << 10, "kib": 1 << 10, "m": 1 << 20, "mi": 1 << 20, "mib": 1 << 20, "g": 1 << 30, "gi": 1 << 30, "gib": 1 << 30,
	}
)

// matching accepts the empty text too, which means that nothing is set.
func matching(pattern, advice string) func(string) (string, error) {
	re := regexp.MustCompile("^(?:" + pattern + ")?$")
	return func(s string) (string, error) {
		if !re.MatchString(s) {
			return "", errors.New(advice)
		}
		return s, nil
	}
}

func pubsubName(collection string) func(string) (string, error) {
	advice := "use 3 to 255 letters, digits and -_.~+%, with a letter first and not goog; or projects/P/" + collection + "/ID"
	match := matching(`(projects/[\w.:-]+/`+collection+`/)?[A-Za-z][\w.~+%-]{2,254}`, advice)
	return func(s string) (string, error) {
		if strings.HasPrefix(s[strings.LastIndex(s, "/")+1:], "goog") {
			return "", errors.New(advice)
		}
		return match(s)
	}
}

func verbatim(s string) (string, error) { return s, nil }

// token must be too long to guess, and fit into a header.
func token(s string) (string, error) {
	if s != "" && (len(s) < 16 || len(s) > 1024 || strings.ContainsFunc(s, func(r rune) bool { return r <= ' ' || r > '~' })) {
		return "", errors.New("use 16 or more ASCII letters, digits and signs, such as the output of `openssl rand -hex 16`")
	}
	return s, nil
}

func sqlNames(s string) (names []string, err error) {
	seen := nameSet{}
	for name := range strings.SplitSeq(s, ",") {
		if name, err = sqlName(strings.TrimSpace(name)); err != nil {
			return nil, errors.New("use names with commas between, and no quotes")
		}
		if seen.has(name) {
			return nil, fmt.Errorf("name %.80s only once", name)
		}
		if name != "" {
			seen.add(name)
			names = append(names, name)
		}
	}
	return names, nil
}

func oneOf[T any](choices map[string]T) func(string) (T, error) {
	return func(s string) (T, error) {
		v, ok := choices[strings.ToLower(s)]
		if !ok {
			return v, fmt.Errorf("use one of %s", strings.Join(slices.Sorted(maps.Keys(choices)), ", "))
		}
		return v, nil
	}
}

func integer(least, most int) func(string) (int, error) {
	return func(s string) (int, error) {
		n, err := strconv.Atoi(s)
		if err != nil || n < least || n > most {
			return 0, fmt.Errorf("use a whole number from %d to %d", least, most)
		}
		return n, nil
	}
}

// optional gives the zero value for the empty text.
func optional[T any](parse func(string) (T, error)) func(string) (T, error) {
	return func(s string) (zero T, _ error) {
		if s == "" {
			return zero, nil
		}
		return parse(s)
	}
}

// scaled reads a quantity. It returns -1 for anything else.
func scaled(s string, units map[string]float64) float64 {
	m := quantity.FindStringSubmatch(s)
	if m == nil {
		return -1
	}
	n, err := strconv.ParseFloat(m[1], 64)
	unit, ok := units[strings.ToLower(m[2])]
	if err != nil || !ok {
		return -1
	}
	return n * unit
}

// duration reads Go's spelling (1m30s) and HOCON's (90 seconds).
func duration(least, most time.Duration) func(string) (time.Duration, error) {
	return func(s string) (time.Duration, error) {
		nanos := scaled(s, timeUnits)
		if d, err := time.ParseDuration(s); err == nil {
			nanos = float64(d)
		}
		if nanos < float64(least) || nanos > float64(most) {
			return 0, fmt.Errorf("use a duration from %v to %v, such as 500ms or 10s", least, most)
		}
		return time.Duration(nanos), nil
	}
}

// millisOr reads a bare number as milliseconds, as the Java Spez did.
func millisOr(parse func(string) (time.Duration, error)) func(string) (time.Duration, error) {
	return func(s string) (time.Duration, error) {
		if _, err := strconv.Atoi(s); err == nil {
			s += "ms"
		}
		return parse(s)
	}
}

func size(least, most float64) func(string) (int, error) {
	return func(s string) (int, error) {
		n := scaled(s, sizeUnits)
		if n < least || n > most {
			return 0, fmt.Errorf("use a size from %s to %.0fGiB, such as 64MiB", smallSize(least), most/(1<<30))
		}
		return int(n), nil
	}
}

func smallSize(bytes float64) string {
	if bytes < 1<<19 {
		return fmt.Sprintf("%.0fKiB", bytes/(1<<10))
	}
	return fmt.Sprintf("%.0fMiB", bytes/(1<<20))
}

func address(s string) (string, error) {
	if s == "" || strings.EqualFold(s, "off") {
		return "", nil
	}
	_, port, _ := net.SplitHostPort(s)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", errors.New("use HOST:PORT or :PORT")
	}
	return s, nil
}

func bucketLocation(s string) (string, error) {
	_, err := archive.ParseLocation(s)
	return s, err
}

func setStart(t *Table, s string) (err error) {
	t.Start, t.StartNow = time.Time{}, strings.EqualFold(s, "now")
	if s == "" || t.StartNow {
		return nil
	}
	if t.Start, err = parseRFC3339(s); err != nil {
		return errors.New("use now, or an RFC 3339 time with its zone, such as 2019-03-06T01:29:25.5Z")
	}
	return nil
}

// parseRFC3339 also takes the lower case and the space that the RFC allows.
func parseRFC3339(s string) (time.Time, error) {
	t, err := time.Parse(time.RFC3339Nano, strings.Replace(strings.ToUpper(s), " ", "T", 1))
	return t.UTC(), err
}

// ParseTime reads a time as a person gives it to a command: RFC 3339, a date
// (midnight UTC), "now", or a span before now such as -2h or -3d.
func ParseTime(s string, now time.Time) (time.Time, error) {
	if strings.EqualFold(s, "now") {
		return now, nil
	}
	if t, err := parseRFC3339(s); err == nil {
		return t, nil
	}
	if t, err := time.Parse(time.DateOnly, s); err == nil {
		return t, nil
	}
	if span, ok := strings.CutPrefix(s, "-"); ok {
		if d, err := duration(0, 100*365*24*time.Hour)(span); err == nil {
			return now.Add(-d), nil
		}
	}
	return time.Time{}, fmt.Errorf("%.60q is not a time: use RFC 3339 (2019-03-06T01:29:25Z), a date (2019-03-06), now, or a span before now (-2h)", s)
}
