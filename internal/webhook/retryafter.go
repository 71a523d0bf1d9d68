package webhook

import (
	"cmp"
	"errors"
	"math"
	"net/http"
	"net/mail"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// maxPause bounds a Retry-After, so that a wrong one cannot stop a feed for good.
const maxPause = time.Hour

// amount matches a number of seconds. It may have that unit, and repeats that a proxy has joined with commas.
var amount = regexp.MustCompile(`^\+?([\d.]+(?:[eE]\+?\d+)?) *(?:s|secs?|seconds?)? *(?:[,;].*)?$`)

// retryAfter returns the pause that an answer asks for, and whether it asks for any.
// A time is taken by the server's own clock, if the answer gives that.
func retryAfter(header http.Header, now time.Time) (pause time.Duration, asked bool) {
	if date, err := http.ParseTime(header.Get("Date")); err == nil {
		now = date
	}
	values := header.Values("Retry-After")
	if millis := cmp.Or(header.Get("Retry-After-Ms"), header.Get("X-Ms-Retry-After-Ms")); millis != "" {
		values = append([]string{millis + "ms"}, values...)
	}
	for _, value := range values {
		pause = max(pause, parsePause(strings.Trim(value, ` "`), now))
	}
	return min(pause, maxPause), len(values) > 0
}

func parsePause(text string, now time.Time) time.Duration {
	if m := amount.FindStringSubmatch(text); m != nil {
		n, err := strconv.ParseFloat(m[1], 64)
		if err != nil && !errors.Is(err, strconv.ErrRange) {
			return 0
		}
		return secondsOrUnixTime(n, now)
	}
	if pause, err := time.ParseDuration(text); err == nil {
		return pause
	}
	rfc3339 := func(text string) (time.Time, error) { return time.Parse(time.RFC3339, text) }
	for _, parse := range []func(string) (time.Time, error){http.ParseTime, mail.ParseDate, rfc3339} {
		if at, err := parse(text); err == nil {
			return at.Sub(now)
		}
	}
	return 0
}

// secondsOrUnixTime takes a number for a time, in seconds or milliseconds, if that is within a day of now.
func secondsOrUnixTime(n float64, now time.Time) time.Duration {
	for _, seconds := range []float64{n, n / 1000} {
		if left := seconds - float64(now.UnixMilli())/1000; math.Abs(left) < (24 * time.Hour).Seconds() {
			n = left
			break
		}
	}
	return time.Duration(min(n, maxPause.Seconds()) * float64(time.Second))
}
