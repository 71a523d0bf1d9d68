package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// maxFileBytes is several times a system's whole bundle of certificates.
	maxFileBytes = 1 << 20
	// fileTimeout ends the wait for a pipe that nobody writes to.
	fileTimeout = 5 * time.Second
)

var errLargeFile = errors.New("it is larger than 1 MiB")

// ReadFile returns the text of a key or a certificate that a setting names, without any byte order mark.
func ReadFile(setting, path string) ([]byte, error) {
	type result struct {
		text []byte
		err  error
	}
	done := make(chan result, 1)
	go func() {
		text, err := readSmall(path)
		done <- result{text, err}
	}()
	r := result{err: fmt.Errorf("it has not ended after %v", fileTimeout)}
	select {
	case r = <-done:
	case <-time.After(fileTimeout):
	}
	if r.err != nil {
		return nil, fileError(setting, path, r.err)
	}
	return r.text, nil
}

func readSmall(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // without the path, which the caller shows
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if err != nil {
		return nil, err
	} else if len(content) > maxFileBytes {
		return nil, errLargeFile
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	return text, err
}

// CheckFile refuses a device or a large file, before a library reads all of it. It leaves other faults to the library.
func CheckFile(setting, path string) error {
	if _, err := smallFile(path); err != nil {
		return fileError(setting, path, err)
	}
	return nil
}

func smallFile(path string) (string, error) {
	if info, err := os.Stat(path); err == nil && path != os.DevNull {
		if info.Mode()&os.ModeDevice != 0 {
			return "", errors.New("it is a device")
		} else if info.Size() > maxFileBytes {
			return "", errLargeFile
		}
	}
	return path, nil
}

// fileVariables name files that Spez's libraries read whole.
var fileVariables = []string{
	"GOOGLE_APPLICATION_CREDENTIALS",
	"PGPASSFILE", "PGSERVICEFILE", "PGSSLROOTCERT", "PGSSLCERT", "PGSSLKEY",
	"OTEL_EXPORTER_OTLP_CERTIFICATE", "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "OTEL_EXPORTER_OTLP_CLIENT_KEY",
}

func checkFileVariables(environ []string) (problems []string) {
	for _, pair := range environ {
		if name, path, _ := strings.Cut(pair, "="); slices.Contains(fileVariables, name) {
			if err := CheckFile(name, path); err != nil {
				problems = append(problems, err.Error())
			}
		}
	}
	return problems
}

func fileError(setting, path string, err error) error {
	return &Error{[]string{fmt.Sprintf("%s %.200q cannot be read: %v", setting, path, err)}}
}
