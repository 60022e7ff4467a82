TOOLS += s3-server

s3-server:
	@scripts/conda s3 minio-server
