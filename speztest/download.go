package speztest

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/md5" //nolint:gosec // Cloud Storage gives it to show damage, and TLS shows the sender.
	"encoding/base64"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

const (
	emulatorURLVar = "SPEZ_EMULATOR_URL"
	googleArchive  = "https://storage.googleapis.com/cloud-spanner-emulator/releases/" + emulatorVersion +
		"/cloud-spanner-emulator_linux_amd64-" + emulatorVersion + ".tar.gz"
	emulatorProgram = "emulator_main"

	// maxEmulatorBytes bounds the archive, and all that is in it. Google's is a tenth of that.
	maxEmulatorBytes = 2 << 30
	// progressEvery is how often a download says how far it is. It ends once it has been silent for maxSilence.
	progressEvery = 2 * time.Second
	maxSilence    = time.Minute
)

var errFetchingOff = errors.New(emulatorURLVar + " is off")

func fetchingOff() bool { return strings.EqualFold(os.Getenv(emulatorURLVar), "off") }

// say tells the user why a start takes long.
func say(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

// cachePath returns a path in the folder that is kept for this version of the emulator.
func cachePath(name string) (string, error) {
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("find a folder for the Spanner emulator: %w", err)
	}
	return filepath.Join(dir, "spez", "emulator-"+emulatorVersion, name), nil
}

// cachedEmulator returns the program that was downloaded, or "". It has that name only once it is whole.
func cachedEmulator() string {
	program, err := cachePath(emulatorProgram)
	if err == nil {
		_, err = os.Stat(program)
	}
	if err != nil {
		return ""
	}
	return program
}

// fetchOnce calls fetch, unless another process has done so meanwhile and have is true.
func fetchOnce(ctx context.Context, have func() bool, fetch func() error) error {
	if have() {
		return nil
	}
	if fetchingOff() {
		return errFetchingOff
	}
	name, err := cachePath("lock")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(name), 0o700); err != nil {
		return err
	}
	lock := flock.New(name)
	locked, err := lock.TryLock()
	if err == nil && !locked {
		say("Waiting for another process, which is fetching the Spanner emulator.")
		_, err = lock.TryLockContext(ctx, 50*time.Millisecond)
	}
	if err != nil {
		return fmt.Errorf("lock %s: %w", name, err)
	}
	defer lock.Close()
	if have() {
		return nil
	}
	return fetch()
}

// downloadedEmulator returns the emulator in the user's cache, and first puts it there if need be.
func downloadedEmulator(ctx context.Context) (string, error) {
	program, err := cachePath(emulatorProgram)
	if err != nil {
		return "", err
	}
	have := func() bool { return cachedEmulator() != "" }
	return program, fetchOnce(ctx, have, func() error {
		return download(ctx, http.DefaultClient, cmp.Or(os.Getenv(emulatorURLVar), googleArchive), program)
	})
}

// download unpacks the emulator from the archive at a URL. Only one call may run for a program at a time.
func download(ctx context.Context, client *http.Client, url, program string) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil || req.URL.Host == "" {
		return fmt.Errorf("%s must be the http or https URL of the archive, or off", emulatorURLVar)
	}
	req.Header.Set("Accept-Encoding", "gzip")                    // if Go asked, it would also unpack what the checksums are of
	from := req.URL.Scheme + "://" + req.URL.Host + req.URL.Path // the rest may be secret
	say("Fetching Google's Spanner emulator %s, once, from %s\ninto %s", emulatorVersion, from, program)

	var p progress
	go p.watch(ctx, cancel)
	partial := program + ".partial"
	defer os.Remove(partial)
	if err := p.unpack(client, req, partial); err != nil {
		return fmt.Errorf("fetch the Spanner emulator from %s: %w", from, cmp.Or(context.Cause(ctx), err))
	}
	say("Fetched %d MB.", p.received.Load()/1e6)
	return os.Rename(partial, program)
}

// progress counts the bytes of one download.
type progress struct {
	// length is not positive unless the server has given it.
	received, length atomic.Int64
}

func (p *progress) Write(b []byte) (int, error) {
	p.received.Add(int64(len(b)))
	return len(b), nil
}

// watch shows progress, and ends a download that makes none.
func (p *progress) watch(ctx context.Context, cancel context.CancelCauseFunc) {
	ticker := time.NewTicker(progressEvery)
	defer ticker.Stop()
	for last, lastAt := int64(0), time.Now(); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		received, length := p.received.Load(), p.length.Load()
		switch {
		case received == last && time.Since(lastAt) >= maxSilence:
			cancel(fmt.Errorf("nothing came for %s", maxSilence))
		case received == last:
			continue
		case length > 0:
			say("  %d of %d MB", received/1e6, length/1e6)
		default:
			say("  %d MB", received/1e6)
		}
		last, lastAt = received, time.Now()
	}
}

// unpack writes the emulator to a file, and checks the whole archive against what the server says of it.
func (p *progress) unpack(client *http.Client, req *http.Request, file string) error {
	resp, err := client.Do(req)
	if err != nil {
		return cmp.Or(errors.Unwrap(err), err) // the outer error has the whole URL
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
	}
	p.length.Store(resp.ContentLength)
	sums := map[string]hash.Hash{
		"crc32c": crc32.New(crc32.MakeTable(crc32.Castagnoli)),
		"md5":    md5.New(), //nolint:gosec // See the import.
	}
	body := io.TeeReader(io.LimitReader(resp.Body, maxEmulatorBytes), io.MultiWriter(p, sums["crc32c"], sums["md5"]))
	err = extract(body, file)
	if errors.Is(err, io.ErrUnexpectedEOF) { // which is also how a body falls short of its Content-Length
		return fmt.Errorf("the archive was cut short after %d bytes", p.received.Load())
	} else if err != nil {
		return err
	}
	for given := range strings.SplitSeq(strings.Join(resp.Header.Values("X-Goog-Hash"), ","), ",") {
		name, want, _ := strings.Cut(strings.TrimSpace(given), "=")
		if sum := sums[name]; sum != nil && base64.StdEncoding.EncodeToString(sum.Sum(nil)) != want {
			return fmt.Errorf("the archive does not have the %s checksum that the server gave", name)
		}
	}
	return nil
}

// extract copies the emulator out of an archive. It reads to the end, where gzip has a checksum of its own.
func extract(compressed io.Reader, file string) error {
	unzipped, err := gzip.NewReader(compressed)
	if err != nil {
		return fmt.Errorf("it is not a .tar.gz archive: %w", err)
	}
	content := io.LimitReader(unzipped, maxEmulatorBytes)
	for archive := tar.NewReader(content); ; {
		entry, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return errors.New("the archive has no " + emulatorProgram)
		} else if err != nil {
			return err
		}
		if entry.Typeflag != tar.TypeReg || path.Base(entry.Name) != emulatorProgram {
			continue
		}
		if err := writeProgram(file, archive); err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, content)
		return err
	}
}

func writeProgram(name string, content io.Reader) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o700) //nolint:gosec // It is a program.
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	err = cmp.Or(err, f.Sync())
	// A child that is being started holds a copy of the descriptor, and Linux runs no file that is open for writing.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return cmp.Or(err, f.Close())
}
