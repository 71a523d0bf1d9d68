package config

import "github.com/spez/spez/internal/archive"

func bucketLocation(text string) (string, error) {
	if text == "" {
		return "", nil
	}
	_, err := archive.ParseLocation(text)
	return text, err
}
