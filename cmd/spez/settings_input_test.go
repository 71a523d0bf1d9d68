package main

import (
	"strings"
	"testing"
)

func TestARefusalIsShortWhateverTheInput(t *testing.T) {
	t.Parallel()
	c := newShop(t).cli
	long, words := strings.Repeat("x", 10_000), strings.Repeat("x ", 5000)
	for _, args := range [][]string{
		{long}, {"run", "--" + long}, {"run", "--once=" + words}, {"run", "-Dspez." + long + "=1"},
		{"run", "--config", writeFile(t, c.dir, "a.conf", "spez.dbName = ${"+long+"}")},
		{"run", "--config", long},
		{"run", "--table-name", long, "--include-columns=a", "--exclude-columns=b"},
		{"run", "--hash-columns=a", "--hash-key-file=/dev/zero"},
		{"run", "--sink=kafka://127.0.0.1:1", "--kafka-ca-file=/dev/zero"},
		{"run", "--sink=postgres://127.0.0.1:1/db?sslrootcert=/dev/zero"},
		{"run", "--spanner-ca-file=/dev/zero"},
		{"run", "postgres://spez:hunter2@127.0.0.1:1/db"},
		{"run", "--webhook-headers=hunter2"},
	} {
		said := c.fails(2, args...).stderr.String()
		if len(said) > 4500 || strings.Contains(said, "hunter2") {
			t.Errorf("%.40s: %d bytes: %.200s", args, len(said), said)
		}
	}
	c.with("GOOGLE_APPLICATION_CREDENTIALS=/dev/zero").fails(2, "run").says("it is a device")
}
