from pbbackend._runfolder.formats import check_format

__all__ = ["check_format"]
